"""Trains a ResNet on a folder of images, which has a subfolder for each class.

With no folder it learns scikit-learn's scans of handwritten digits (UCI Machine Learning
Repository; E. Alpaydin and C. Kaynak).
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import PIL.Image
import sklearn.datasets

from cudnn_jax.flax import linen as nn  # In place of `from flax import linen as nn`.

BATCH = 64


class ResNet(nn.Module):
    classes: int
    widths: tuple[int, ...]
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, is_training: bool) -> jax.Array:
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), use_bias=False, dtype=self.dtype)
        norm = functools.partial(nn.BatchNorm, not is_training, momentum=0.9, dtype=self.dtype)
        x = norm(activation="relu")(conv(self.widths[0])(x))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for width in self.widths:
            strides, skip = 1 if width == x.shape[-1] else 2, x
            if strides > 1:
                skip = norm()(conv(width, kernel_size=(1, 1), strides=strides)(x))
            x = norm(activation="relu")(conv(width, strides=strides)(x))
            x = norm(activation="relu")(conv(width)(x), skip=skip)  # One pass for all three.
        return nn.Dense(self.classes)(x.mean((1, 2)))


def train(model: ResNet, images: np.ndarray, labels: np.ndarray, epochs: int) -> float:
    """The accuracy on a fifth of the images, which it does not learn."""
    rng = np.random.default_rng(0)
    held_out, learnt = np.split(rng.permutation(len(images)), [len(images) // 5])
    batch = min(BATCH, len(learnt))
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, epochs * (len(learnt) // batch)))
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), images[:1], True)
    moments = optimizer.init(variables["params"])

    @jax.jit
    def step(variables: Any, moments: Any, images: Any, labels: Any) -> Any:
        def loss_of(params: Any) -> Any:
            given = variables | {"params": params}
            logits, state = model.apply(given, images, True, mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

        (loss, state), gradients = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
        updates, moments = optimizer.update(gradients, moments, variables["params"])
        return state | {"params": optax.apply_updates(variables["params"], updates)}, moments, loss

    @jax.jit
    def accuracy(variables: Any, images: Any, labels: Any) -> jax.Array:
        return (jnp.argmax(model.apply(variables, images, False), -1) == labels).mean()

    for epoch in range(1, epochs + 1):
        for chosen in rng.permutation(learnt)[len(learnt) % batch :].reshape(-1, batch):
            variables, moments, loss = step(variables, moments, images[chosen], labels[chosen])
        share = float(accuracy(variables, images[held_out], labels[held_out]))
        print(f"epoch {epoch}  loss {loss:.3f}  held-out accuracy {share:.1%}", flush=True)
    return share


def read(folder: Path | None, side: int) -> tuple[np.ndarray, np.ndarray]:
    if folder is None:
        digits = sklearn.datasets.load_digits()
        return (digits.images[..., None] / 16).astype(np.float32), digits.target
    known = PIL.Image.registered_extensions()
    files = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in known)
    images = [PIL.Image.open(path).convert("RGB").resize((side, side)) for path in files]
    _, labels = np.unique([path.parent.name for path in files], return_inverse=True)
    return np.array(images, np.float32) / 255, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--side", type=int, default=64, help="to which images are resized")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()

    if min(arguments.side, arguments.epochs) < 1:
        parser.error("--side and --epochs must be at least 1")
    try:
        images, labels = read(arguments.folder, arguments.side)
    except OSError as error:
        parser.error(str(error))
    if len(images) < 5:
        parser.error(f"the subfolders of {arguments.folder} hold {len(images)} images; it needs 5")
    is_small = jax.default_backend() == "cpu"
    size = ((16, 32), "float32") if is_small else ((64, 64, 128, 128, 256, 256), "bfloat16")
    train(ResNet(int(labels.max()) + 1, *size), images, labels, arguments.epochs)


if __name__ == "__main__":
    main()
