import numpy as np
import paddle
from common import Points, make_net, report

data, scores, models = Points(36), [], []
for fold, held_out in enumerate(np.array_split(np.random.permutation(36), 3)):
    part = paddle.io.Subset(data, [i for i in range(36) if i not in held_out])
    loader = paddle.io.DataLoader(
        part, batch_size=8, shuffle=True, collate_fn=lambda s: [np.stack(c) for c in zip(*s, strict=True)]
    )
    model = make_net(4 + fold)
    schedule = paddle.optimizer.lr.StepDecay(0.05, 1, 0.5)
    opt = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    for _ in range(2):
        for x, y in loader:
            paddle.nn.functional.cross_entropy(model(x), y).backward()
            opt.step()
            opt.clear_grad()
        schedule.step()
    scores.append(model(paddle.to_tensor(data.x[held_out])).mean().item())
    models.append(model)
    paddle.save(model.state_dict(), f"fold-{fold}.pdparams")

report(scores, *models)
