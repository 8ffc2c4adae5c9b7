"""Keras on TensorFlow: the two reference networks, each step one compiled graph."""

from typing import Any

import keras
import tensorflow as tf

from experiments.bench import worker


def step(name: str, **changes: Any) -> dict[str, Any]:
    recipe = worker.recipe(name, **changes)
    spec, size, side = recipe.architecture, recipe.batch_size, recipe.preprocessing.size
    keras.mixed_precision.set_global_policy(recipe.precision.replace("bf", "mixed_bf"))
    network = keras.Sequential([keras.Input((side, side, 1))])
    for layer in spec.convolutions:
        network.add(keras.layers.Conv2D(layer.channels, layer.kernel, activation="relu"))
        if layer.pool:
            network.add(keras.layers.MaxPooling2D())
    network.add(keras.layers.Flatten())
    network.add(keras.layers.Dropout(spec.dropout))
    network.add(keras.layers.Dense(spec.features, spec.output))
    head = keras.layers.Dense(128 if name == "paper" else 1, dtype="float32")
    head.build((None, 10 if name == "paper" else 1))
    params = network.trainable_variables + head.trainable_variables
    adadelta, sgd = keras.optimizers.Adadelta(1.0, 0.95, 1e-7), keras.optimizers.SGD(1e-3, 0.5)
    optimizer, images = adadelta if name == "paper" else sgd, tf.constant(worker.pixels(1280, side))

    def objective(f: Any) -> Any:
        if name == "paper":
            g = head(tf.one_hot(tf.range(size) % 10, 10))
            cross = tf.reduce_sum((f - tf.reduce_mean(f, 0)) * (g - tf.reduce_mean(g, 0))) / size
            moments = tf.matmul(f, f, transpose_a=True) * tf.matmul(g, g, transpose_a=True)
            return tf.reduce_sum(moments) / (2 * (size - 1) ** 2) - cross
        logits = head(tf.reduce_sum((f[: size // 2] - f[size // 2 :]) ** 2, 1, keepdims=True))[:, 0]
        same = tf.cast(tf.range(size // 2) % 2, "float32")
        penalty = 4e-4 * tf.add_n([tf.nn.l2_loss(p) for p in params if p.ndim > 1])
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(same, logits)) + penalty

    @tf.function
    def update() -> Any:
        x = (
            tf.cast(tf.gather(images, tf.random.uniform((size,), 0, 1280, "int32")), "float32")
            / 255
        )
        with tf.GradientTape() as tape:
            loss = objective(tf.cast(network(x, training=True), "float32"))
        optimizer.apply(tape.gradient(loss, params), params)
        return loss

    return worker.timed(lambda: update().numpy())


if __name__ == "__main__":
    worker.serve({"step": step})
