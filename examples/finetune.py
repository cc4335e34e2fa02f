"""Fine-tuning: the digits model's frozen backbone, under a new head that tells odd from even.

resumer train configs/digits.yaml
resumer train configs/finetune.yaml
"""

from digits import Digits, DigitSet


class ParitySet(DigitSet):
    def __getitem__(self, index):
        image, digit = super().__getitem__(index)
        return image, digit % 2


class Parity(Digits):
    def train_data(self):
        return ParitySet("train")

    def val_data(self):
        return ParitySet("val")
