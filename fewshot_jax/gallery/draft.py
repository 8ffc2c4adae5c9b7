"""A gallery's next contents, while examples are added and its encoder may still be chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data import images
from fewshot_jax.embedding.answers import Label
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery import reading
from fewshot_jax.gallery.choosing import Original, why_backbone
from fewshot_jax.gallery.contents import Contents
from fewshot_jax.gallery.examples import Enrolment


class Draft:
    """A change that fails leaves it as it was. It is for one thread at a time."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._enrolment: Enrolment | None = None  # what was added since the contents were made
        # While the examples may still choose the backbone: all that were given, each with a
        # digest of its ink, and the precision that the backbone would run at.
        self._originals: list[tuple[Original, bytes]] | None = None
        self._precision = ""

    @classmethod
    def empty(cls, model: Any, precision: str) -> Self:
        """Without a `model`, it starts on the encoder of drawings and keeps the choice open."""
        from fewshot_jax.embedding.model_file import load_encoder

        encoder = load_encoder(model, precision)
        nothing = reading.no_examples(encoder)
        draft = cls(Contents(encoder, encoder.name, nothing, nothing))
        draft._originals, draft._precision = [] if model is None else None, precision
        return draft

    def _enrol(self, items: Any, labels: Any, origins: Any = None) -> list[bytes]:
        """Returns the digest of each item's content."""
        now = self._contents
        enrolment = self._enrolment or Enrolment(now.examples)
        new = reading.examples(now.model, items, labels, now.width, enrolment.counts)
        if not len(new):
            raise FewshotError(f"A class needs a name and an image; got {labels!r} and 0.")
        new = reading.with_origins(new, origins) if origins else new
        # Equal vectors may be two things that were measured alike, so only images are refused.
        if reading.keeps_images(now.model) or any(new.names):
            enrolment.require_one_class_each(new)
        enrolment.add(new)
        self._enrolment = enrolment
        return new.contents

    def _switch_if_needed(self, new: Sequence[Original] = ()) -> bool:
        """Enrol everything again on the backbone, with the `new` examples, if they all need it."""
        from fewshot_jax.embedding.pretrained import DEFAULT

        every = [*(original for original, _ in self._originals or ()), *new]
        if not (reason := why_backbone(every, self._contents.model)):
            return False
        other = self.empty(DEFAULT, self._precision)
        labels, origins = [each.label for each in every], [each.origin for each in every]
        other._enrol([each.image for each in every], labels, origins)
        log.info(f"Using {DEFAULT}: {reason}.")
        vars(self).update(vars(other))
        return True

    def add(self, given: Any, labels: Label | Sequence[Label]) -> None:
        """Add inputs under one label, or one each: all of them, or none."""
        items = reading.listed(self._contents.model, given)
        if self._originals is None or not len(items):
            self._enrol(items, labels)
            return
        images.require_scale(items, None)
        each_label = [labels] * len(items) if isinstance(labels, str | int) else labels
        # These read the caller's own items, and so serve only until this call ends.
        new = [
            Original(label, reading.origin(x), x)
            for label, x in zip(each_label, items, strict=True)
        ]
        if new[0].look == "photograph" and self._switch_if_needed(new):
            return
        try:
            inks = self._enrol(items, labels)
        except FewshotError:  # What ink cannot read or tell apart, the backbone may.
            if not self._switch_if_needed(new):
                raise
        else:
            self._originals += zip((each.copied() for each in new), inks, strict=True)

    def finished(self) -> Contents:
        """The contents with all that was added, under the encoder that they need."""
        if self._enrolment and self._originals and not self._switch_if_needed():
            log.info(f"Using {self._contents.model_name}: these are drawings.")
        if self._enrolment:
            self._contents = replace(self._contents, examples=self._enrolment.examples())
            self._enrolment = None
        return self._contents

    def rename(self, classes: Mapping[Label, Label]) -> None:
        """Calibration examples follow, or they would become strangers to their own class."""
        now = self.finished()
        examples, calibration = now.examples.renamed(classes), now.calibration.renamed(classes)
        self._contents = replace(now, examples=examples, calibration=calibration)
        if self._originals:
            by_text = {str(old): new for old, new in classes.items()}
            self._originals = [
                (replace(each, label=by_text.get(str(each.label), each.label)), ink)
                for each, ink in self._originals
            ]

    def remove(self, rows: set[int]) -> None:
        """Remove these rows of the `finished` contents."""
        examples = self.finished().examples
        kept = examples.take(row for row in range(len(examples)) if row not in rows)
        self._contents = replace(self._contents, examples=kept)
        if self._originals:
            held = kept.held
            self._originals = [
                (each, ink) for each, ink in self._originals if (str(each.label), ink) in held
            ]
