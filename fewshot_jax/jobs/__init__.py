"""What each command does, as functions that notebooks and experiments call too."""
