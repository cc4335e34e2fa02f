import paddle
from common import Points, make_net, report


def train():
    loader = paddle.io.DataLoader(Points(40), batch_size=8, shuffle=True)
    model = make_net()
    opt = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for _ in range(4):
        for batch in loader:

            def moved(value):
                return [moved(item) for item in value] if isinstance(value, list) else value.cpu()

            x, y = moved(batch)
            paddle.nn.functional.cross_entropy(model(x), y).backward()
            opt.step()
            opt.clear_grad()
    report(model)


train()
