"""The README's picture: a gallery's real answers on the drawings that `fewshot demo` leaves."""

from experiments.lab import Lab, Outputs
from fewshot_jax import Gallery
from fewshot_jax.data import samples
from fewshot_jax.reporting import plots


def build(lab: Lab) -> Outputs:
    from matplotlib.figure import Figure

    gallery, names = Gallery(), list(samples.ENROLLED | samples.STRANGERS)
    for name in samples.ENROLLED:
        gallery.add(name, [samples.drawing(name, 1)])
    queries = [samples.drawing(name, 0) for name in names]
    figure = Figure(figsize=(9, 2.75), layout="constrained")
    top, bottom = figure.subplots(2, len(names), subplot_kw={"xticks": [], "yticks": []})
    for above, below, name, query, answer in zip(
        top, bottom, names, queries, gallery.predict(queries), strict=True
    ):
        if name in samples.ENROLLED:
            above.imshow(samples.drawing(name, 1), cmap="gray")
            above.set_title(name, size=10)
        else:
            above.axis("off")
        below.imshow(query, cmap="gray")
        said = f"{answer.label} {answer.confidence:.0%}" if answer.known else "unknown"
        below.set_xlabel(said, color=plots.COLOURS[not answer.known])
    top[0].set_ylabel("one example")
    bottom[0].set_ylabel("new drawing")
    return {"signs": plots.png(figure)}
