import paddle
from common import Points, report

paddle.enable_static()
x, y = paddle.static.data("x", [None, 4]), paddle.static.data("y", [None, 1], "int64")
hidden = paddle.nn.functional.dropout(paddle.static.nn.fc(x, 8, activation="tanh"), 0.2)
loss = paddle.nn.functional.cross_entropy(paddle.static.nn.fc(hidden, 2), y)
rate = paddle.optimizer.lr.ExponentialDecay(0.05, 0.9)
paddle.optimizer.Adam(rate).minimize(loss)
exe = paddle.static.Executor()
exe.run(paddle.static.default_startup_program())
loader = paddle.io.DataLoader(Points(40), feed_list=[x, y], batch_size=8, shuffle=True, return_list=False)
losses = []
for _ in range(4):
    for data in loader():
        (value,) = exe.run(paddle.static.default_main_program(), feed=data, fetch_list=[loss])
        losses.append(float(value))
        rate.step()
report(losses)
