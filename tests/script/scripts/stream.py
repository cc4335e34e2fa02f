import numpy as np
import paddle
from common import make_net, report


class Shards(paddle.io.IterableDataset):
    def __iter__(self):
        info = paddle.io.get_worker_info()
        for i in range(info.id, 36, info.num_workers):
            yield {"x": np.random.randn(4).astype("float32"), "y": i % 2, "id": i}


model, ids = make_net(), []
opt = paddle.optimizer.Adam(0.02, parameters=model.parameters())
for _ in range(3):
    for batch in paddle.io.DataLoader(Shards(), batch_size=6, num_workers=2):
        paddle.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
        opt.step()
        opt.clear_grad()
        ids += batch["id"].tolist()
assert sorted(ids) == sorted(list(range(36)) * 3)
report(model, ids)
