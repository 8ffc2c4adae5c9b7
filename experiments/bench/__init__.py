"""This library beside its peers. Each contender runs in a process of its own."""
