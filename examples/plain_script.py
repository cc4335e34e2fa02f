"""An ordinary script that knows nothing of resumer:  resumer run examples/plain_script.py --epochs 40"""

import argparse

import paddle
import paddle.nn.functional as F
from paddle import nn
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=40)
args = parser.parse_args()

images, labels = load_digits(return_X_y=True)
dataset = paddle.io.TensorDataset([paddle.to_tensor(images / 16, "float32"), paddle.to_tensor(labels[:, None])])
loader = paddle.io.DataLoader(dataset, batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())

for epoch in range(1, args.epochs + 1):
    total = 0.0
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        total += loss.item()
    if epoch % 10 == 0:
        print(f"epoch {epoch}: loss {total / len(loader):.6f}")
