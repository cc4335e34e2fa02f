"""Answers with the model that adapter.py trained, through paddle.inference.

python examples/adapter_serve.py PREFIX TOKENIZER_FOLDER TEXT...
"""

import sys

import paddle.inference
from adapter import PACKAGES, encoded, tokenizer_in


def main(prefix, folder, *texts):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")  # Paddle 2.6 has .pdmodel for .json
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    for name, array in zip(("tokens", "mask"), encoded(tokenizer_in(folder), texts), strict=True):
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    logits = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    for text, label in zip(texts, logits.argmax(axis=1), strict=True):
        print(f"{PACKAGES[label]:<10} {text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
