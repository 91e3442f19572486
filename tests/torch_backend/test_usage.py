"""PyTorch's other features, and its users' habits, around a compiled model."""

import pytest
import torch
from backend_harness import Stack, Twins, gradients, minimum_bytes
from torch import distributed, nn

import holdall as ha


def rows(device, count=1024, width=32):
    return torch.randn(count, width, device=device)


@torch.library.custom_op("holdall_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rand_like(x)


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda _, gradient: noisy(gradient))


def test_a_custom_operator_repeats_its_draws_and_makes_none_for_an_unused_output(device):
    class Noisy(Stack):
        def forward(self, x):
            for block in self.blocks:
                x = noisy(block(x))
            return x.mean(), noisy(x)

    Twins(Noisy(depth=3), device, lambda model, x: model(x)[0]).compile("min").check(rows(device))


def test_nested_regions_are_planned_inside(device):
    apply = torch.compiler.nested_compile_region(lambda block, x: block(x))

    class Nested(Stack):
        def forward(self, x):
            return apply(self.blocks[1], apply(self.blocks[0], x)).square().mean()

    twins, x = Twins(Nested(depth=2, dropout=0.2), device), rows(device)
    twins.compile(twins.eager_peak(x) * 4 // 5).check(x)


def test_what_a_branch_makes_is_counted(device):
    class Branching(nn.Linear):
        def forward(self, x):
            return torch.cond(x.sum() > 0, *[lambda y: y.repeat(16, 1).sin().mean()] * 2, (super().forward(x),))

    twins, x = Twins(Branching(32, 32), device), rows(device)
    twins.eager_peak(x)
    twins.compile(minimum_bytes(twins.twin, x)).check(x)


def test_the_caller_may_change_an_output_that_is_a_view(device):
    class Viewing(Stack):
        def forward(self, x):
            y = self.blocks[0].norm(x) + 1
            return y.view(-1, 32), super().forward(y + 2)

    def loss(model, x):
        y, rest = model(x)
        return y.mul_(3).mean() + rest

    twins = Twins(Viewing(depth=3), device, loss).compile("min")
    for _ in range(2):
        twins.check(rows(device).view(4, -1, 32))


def test_a_gradient_that_needs_no_tangent_is_kept(device):
    class WithPenalty(torch.autograd.Function):
        @staticmethod
        def forward(context, x, penalty):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient, torch.ones((), device=device)

    class Routed(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            return WithPenalty.apply(x * self.bias, scores.square().mean()).mean(), scores

    Twins(Routed(32, 32), device, lambda model, x: model(x)[0]).compile(None).check(rows(device))


def test_a_refusal_names_a_budget_that_works_whichever_outputs_are_used(device):
    class Heads(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.sin(), y.repeat(4, 1).cos(), y.square().mean()

    twins, x = Twins(Heads(32, 32), device, lambda model, x: sum(each.sum() for each in model(x))), rows(device)
    twins.eager_peak(x)
    twins.compile(minimum_bytes(twins.twin, x))
    for _ in range(2):
        twins.check(x)


def test_an_inputs_gradient_is_counted_once_it_is_no_leaf(device):
    def energy(inputs):
        return sum(x.square().sum() for x in inputs)

    leaves = [rows(device).requires_grad_() for _ in range(4)]
    assert minimum_bytes(energy, leaves) < 4 * leaves[0].nbytes < minimum_bytes(energy, [2 * x for x in leaves])


def test_a_whole_tensor_is_counted_when_a_parameters_gradient_is_a_slice_of_it(device):
    def prefixed(x, prefixes):
        for prefix in prefixes:
            x = torch.cat([prefix, x]).sin()[1:]
        return x.sum()

    x = rows(device)
    assert minimum_bytes(prefixed, x, [nn.Parameter(rows(device, 1)) for _ in range(8)]) > 8 * x.nbytes


def test_a_changed_budget_is_read():
    options, x = {"budget": "1KiB"}, rows("cpu")
    compiled = torch.compile(lambda x: x.sin().cos(), backend="holdall", options=options)
    with pytest.raises(ha.BudgetError) as refusal:
        compiled(x)
    options["budget"] = refusal.value.minimum_bytes
    assert torch.equal(compiled(x), x.sin().cos())


def test_autocast_around_the_backward_pass_changes_nothing(device):
    model, x, results = Stack(depth=1).to(device), rows(device), []
    for casts in (False, True):
        model.zero_grad()
        loss = torch.compile(model, backend="holdall", options={"budget": "min"})(x)
        with torch.autocast(device, enabled=casts):
            loss.backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_second_derivative_is_an_error():
    x = rows("cpu", 4).requires_grad_()
    loss = torch.compile(lambda x: x.sin().exp().sum(), backend="holdall")(x)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


def test_a_mode_and_a_sparse_gradient_are_refused_by_name():
    with pytest.raises(ha.InputError, match="no option 'mode'"):
        torch.compile(lambda x: x + 1, backend="holdall", mode="max-autotune")(rows("cpu", 4))
    with pytest.raises(ha.InputError, match="sparse=False"):
        torch.compile(nn.Embedding(8, 4, sparse=True), backend="holdall")(torch.arange(4))


def test_distributed_data_parallel_may_cut_the_graph_at_its_buckets(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    try:
        twins = Twins(Stack(depth=2, width=256, dropout=0.1), "cpu")
        wrapped = nn.parallel.DistributedDataParallel(twins.twin, bucket_cap_mb=1)
        twins.budget, twins.compiled = "min", torch.compile(wrapped, backend="holdall", options={"budget": "min"})
        for count in (16, 24):
            twins.check(rows("cpu", count, 256))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_keeps_a_budget_once_pytorch_may_compile_it(device, layer):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer(32, 32)

        def forward(self, x):
            return self.layer(x)[0].square().mean()

    twins, x = Twins(Recurrent(), device), torch.randn(3, 512, 32, device=device)
    with torch._dynamo.config.patch(allow_rnn=True):
        twins.compile(minimum_bytes(twins.twin, x)).check(x)
