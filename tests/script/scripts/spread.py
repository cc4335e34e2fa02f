import paddle
from common import Points, make_net, report
from engine import solver

if __name__ == "__main__":
    one = solver.Solver(make_net())
    outcome = one.fit(
        paddle.io.DataLoader(Points(40), batch_size=8, shuffle=True), paddle.io.DataLoader(Points(8), batch_size=8)
    )
    report(outcome, one.model, one.best, one.tick(), solver.calls, solver.Solver.total)
