"""A training command's `--help`: the flags that most runs need. `--help-all` has the rest."""

import argparse
from typing import Any, NoReturn, get_args, get_type_hints

from fewshot_jax._runtime.settings import flag

COMMON = {
    "dataset": ("DATA", "a folder of images, an .npz, tfds:NAME, mnist, digits or omniglot"),
    "recipe": ("NAME", "sets every other default: {recipes}. The data may choose another"),
    "out": ("FOLDER", "the run's folder; by default a new one under runs/"),
    "resume": ("", "go on with the run in --out, or with the latest"),
    "epochs": ("N", "passes over the training images"),
    "steps": ("N", "training steps"),
    "batch_size": ("N", "images a step"),
    "learning_rate": ("RATE", "the peak rate"),
    "loss": ("NAME", "what to train on; --help-all lists them"),
    "size": ("PIXELS", "the side of the network's input"),
    "init": ("MODEL", "a saved model to fine-tune, or 'shipped'"),
    "seed": ("N", "of the weights, batches and augmentation"),
    "seeds": ("N [N ...]", "train once for each, and print the mean"),
}


def show(command: str, defaults: Any) -> NoReturn:
    values = vars(defaults) | defaults.run.flat() | defaults.training.flat()
    recipes = ", ".join(get_args(get_type_hints(type(defaults))["recipe"]))
    parser = argparse.ArgumentParser(
        f"fewshot {command}", "%(prog)s [FLAGS]", type(defaults).__doc__, add_help=False
    )
    for name in (name for name in COMMON if name in values):
        word, text = COMMON[name]
        text += f" (default: {values[name]})" * bool(values[name] or name == "seed")
        form: Any = {"metavar": word} if word else {"action": "store_true"}
        parser.add_argument(flag(name), help=text.format(recipes=recipes), **form)
    parser.add_argument("--help-all", action="store_true", help="show every flag of the recipe")
    parser.print_help()
    parser.exit()
