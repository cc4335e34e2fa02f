import paddle
from common import Points, make_net, report


def train(model, parameters, epochs):
    opt = paddle.optimizer.Adam(0.02, parameters=parameters)
    loader = paddle.io.DataLoader(Points(24), batch_size=8, shuffle=True)
    for _ in range(epochs):
        for x, y in loader:
            loss = paddle.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            opt.clear_grad()
    return loss.item()


model = make_net()
first = train(model, model.parameters(), 2)
paddle.save(model.state_dict(), "pretrained.pdparams")
kept = make_net()
kept.set_state_dict(model.state_dict())
model[4] = paddle.nn.Linear(8, 3)
second = train(model, model[4].parameters(), 2)
third = train(model, model.parameters(), 2)
paddle.save(model.state_dict(), "tuned.pdparams")
report(model, kept, first, second, third)
