import paddle
from common import Points, make_net, report


class Losses(paddle.callbacks.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, step, logs=None):
        self.seen.append((logs["loss"], logs["acc"]))


model = paddle.Model(make_net())
rate = paddle.optimizer.lr.ExponentialDecay(0.05, 0.95)
model.prepare(
    paddle.optimizer.Adam(rate, parameters=model.parameters()), paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy()
)
losses, early = Losses(), paddle.callbacks.EarlyStopping("loss", patience=5)
model.fit(Points(40), Points(16), batch_size=8, epochs=4, save_dir="output", callbacks=[losses, early], verbose=1)
report(model.network, losses.seen, early.best_value, model.evaluate(Points(8), verbose=0))
