"""Writes tfds.tar.gz: a tiny data set, prepared by TFDS in both formats. Needs the [tf] extra."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds


class Shades(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Image(shape=(None, None, 1)),
            "shade": tfds.features.ClassLabel(names=["dark", "light"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(30), "test": self._generate_examples(6)}

    def _generate_examples(self, count):
        for index in range(count):
            picture = np.full((6 + index % 3, 8, 1), 40 + 150 * (index % 2) + index, np.uint8)
            yield index, {"picture": picture, "shade": index % 2}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for form in ("array_record", "tfrecord"):
            Shades(data_dir=f"{folder}/{form}").download_and_prepare(file_format=form)
        shutil.make_archive(str(Path(__file__).with_name("tfds")), "gztar", folder)
