import paddle
from common import Points, report
from paddle import nn

G, D = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
temperature = paddle.create_parameter([1], "float32", default_initializer=nn.initializer.Constant(1))
opt_d = paddle.optimizer.Adam(0.01, parameters=D.parameters())
opt_g = paddle.optimizer.Adam(0.02, parameters=G.parameters())
opt_t = paddle.optimizer.SGD(0.01, parameters=[temperature])
loader = paddle.io.DataLoader(Points(24), batch_size=8, shuffle=True)

for _epoch in range(2):
    for real, _ in loader:
        fake = G(paddle.randn([8, 2])) * temperature
        for _ in range(2):
            opt_d.clear_grad()
            (D(fake.detach()).mean() - D(real).mean()).backward()
            opt_d.step()
        (-D(fake).mean()).backward()
        for opt in (opt_g, opt_t):
            opt.step()
            opt.clear_grad()

report(G, D, temperature.item())
