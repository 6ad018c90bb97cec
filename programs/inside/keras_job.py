"""A regression under Keras's `fit`, which BackupAndRestore resumes when it is run again."""

import argparse
from pathlib import Path

import keras
import numpy as np

BATCH_SIZE = 8


class SayWhatWasRestored(keras.callbacks.Callback):
    """Prints the optimizer's count of updates, since BackupAndRestore prints nothing."""

    def on_train_begin(self, logs=None):
        if updates := int(self.model.optimizer.iterations.numpy()):
            print(f"Restored {updates} updates", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--epoch_length", type=int, required=True)
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    inputs = np.random.randn(args.epoch_length * BATCH_SIZE, 8).astype("float32")
    layers = [keras.Input((8,)), keras.layers.Dense(32, "gelu"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.AdamW(1e-2), "mse")
    model.fit(
        inputs,
        inputs.sum(1, keepdims=True),
        batch_size=BATCH_SIZE,
        epochs=args.epochs,
        shuffle=False,  # the backup holds no random state
        callbacks=[keras.callbacks.BackupAndRestore("out/backup"), SayWhatWasRestored()],
        verbose=2,
    )
    Path("out/final.bin").write_bytes(b"".join(each.tobytes() for each in model.get_weights()))


if __name__ == "__main__":
    main()
