"""The workloads in TorchOpt and in BOAT for PyTorch, where those do the same job."""

from __future__ import annotations

import os

import boat_torch
import torch
import torchopt

from speed import pytorch
from speed.workloads import CG_STEPS, OUTER_RATE, Workload


class TorchOpt(pytorch.Loop):
    """The plain loops with TorchOpt's differentiable SGD, and its implicit layer for CG."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self.sgd = torchopt.sgd(work.rate)

    def descend(self, y, loss, graph):
        grads = torch.autograd.grad(loss, y, create_graph=graph)
        updates, _ = self.sgd.update(grads, self.sgd.init(tuple(y)), inplace=False)
        return torchopt.apply_updates(tuple(y), updates, inplace=False)

    def implicit(self):
        def loss_at(y, x):
            return pytorch.train_loss(self.work, pytorch.scales_of(self.kind, x), y, *self.train)

        solver = torchopt.linear_solve.solve_cg(maxiter=CG_STEPS, rtol=0, atol=0)

        @torchopt.diff.implicit.custom_root(torch.func.grad(loss_at), argnums=1, solve=solver)
        def solve(y, x):
            with torch.enable_grad():
                for _ in range(self.work.steps):
                    y = self.descend(y, loss_at(y, x.detach()), False)
                    y = tuple(p.detach().requires_grad_() for p in y)
            return y

        y = solve(tuple(self.y), self.x[0])
        loss = pytorch.val_loss(self.kind, y, *self.val)
        loss.backward(inputs=self.x)
        self.y = [p.detach().requires_grad_() for p in y]
        return loss


class Weights(torch.nn.Module):
    """A model that returns its parameters, so that the plain losses serve."""

    def __init__(self, values) -> None:
        super().__init__()
        self.count = len(values)
        for i, value in enumerate(values):
            setattr(self, f"p{i}", torch.nn.Parameter(value.detach()))

    def forward(self):
        return [getattr(self, f"p{i}") for i in range(self.count)]


def lower_loss(feed, upper, lower, **kwargs):
    scales = pytorch.scales_of(feed["work"].kind, upper()[0])
    return pytorch.train_loss(feed["work"], scales, lower(**kwargs), *feed["batch"])


def upper_loss(feed, upper, lower, **kwargs):
    return pytorch.val_loss(feed["work"].kind, lower(**kwargs), *feed["batch"])


class Boat(pytorch.Base):
    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        maml = work.outer is None
        lower = Weights(self.y)
        upper = lower if maml else Weights(self.x)
        self.adam = torch.optim.Adam(upper.parameters(), OUTER_RATE, fused=True)
        self.adam.register_step_pre_hook(self.keep_gradient)
        config = {
            "fo_op": None,
            "gm_op": ["NGD"],
            "na_op": ["IAD" if maml else "CG" if work.implicit else "RAD"],
            "lower_iters": work.steps,
            "lower_level_model": lower,
            "upper_level_model": upper,
            "lower_level_var": list(lower.parameters()),
            "upper_level_var": list(upper.parameters()),
            "lower_level_opt": torch.optim.SGD(lower.parameters(), work.rate),
            "upper_level_opt": self.adam,
            "device": "cpu",
            "return_grad": False,
            "accumulate_grad": maml,
            "copy_last_param": not maml,
            "loss_log_path": os.devnull,
            "CG": {"k": CG_STEPS, "tolerance": 0.0},
            "RGT": {"truncate_iter": 0},
            "GDA": {"alpha_init": 0.0, "alpha_decay": 0.0},
        }
        losses = {
            "lower_level_loss": {"function": f"{__name__}.{'upper' if maml else 'lower'}_loss"},
            "upper_level_loss": {"function": f"{__name__}.upper_loss"},
        }
        self.problem = boat_torch.Problem(config, losses).build_ll_solver().build_ul_solver()
        self.tasks = len(self.train[0]) if maml else 1
        self.feeds = [
            [self.feed(task) for task in zip(*batch, strict=True)] if maml else self.feed(batch)
            for batch in (self.train, self.val)
        ]

    def feed(self, batch):
        return {"work": self.work, "batch": batch}

    def keep_gradient(self, optimizer, *_):
        self.grads = [p.grad for p in optimizer.param_groups[0]["params"]]

    def step(self) -> float:
        self.problem.loss_history.clear()  # or the log's growth would be timed
        self.problem.run_iter(*self.feeds, current_iter=0)
        return self.problem.loss_history[-1]["ul_loss"]

    def gradient(self):
        # It sums over tasks.
        return [grad.detach().numpy() / self.tasks for grad in self.grads]


FORMS = {"TorchOpt": TorchOpt, "boat-torch": Boat}
