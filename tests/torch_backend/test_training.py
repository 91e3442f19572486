import gc
import weakref

import pytest
import torch
import transformers
from backend_harness import Stack, Twins, gradients, minimum_bytes
from torch import nn
from torch.nn import functional

import holdall as ha


def rows(device, count=2048, width=32):
    return torch.randn(count, width, device=device)


@pytest.mark.parametrize("spill", [True, False])
def test_a_third_of_the_memory_gives_eagers_step_with_dropout(device, spill):
    twins, x = Twins(Stack(depth=12, dropout=0.25), device), rows(device)
    twins.compile(twins.eager_peak(x) // 3, spill=spill)
    for _ in range(2):
        twins.check(x)


def test_every_budget_gives_the_same_bits(device):
    model, x = Stack(dropout=0.1), rows(device)
    peak, results = Twins(model, device).eager_peak(x), []
    for budget in (None, peak * 2 // 3, peak // 2, "min", "auto"):
        twins = Twins(model, device).compile(budget)
        twins.check(x)
        results.append(gradients(twins.twin))
    for each in results[1:]:
        torch.testing.assert_close(each, results[0], rtol=0, atol=0)


def test_batch_statistics_move_once(device):
    layers = [each for _ in range(10) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))]
    twins = Twins(nn.Sequential(*layers), device, lambda model, x: model(x).mean())
    x = torch.randn(8, 8, 32, 32, device=device)
    twins.compile(twins.eager_peak(x) * 2 // 3)
    for _ in range(2):
        twins.check(x)
    assert twins.twin[1].num_batches_tracked == 2


def test_a_recomputed_value_reads_a_buffer_as_it_was(device):
    class Counting(Stack):
        def forward(self, x):
            self.count += 1
            return super().forward(x * self.count)

    model = Counting()
    model.register_buffer("count", torch.zeros(()))
    twins = Twins(model, device, lambda model, x: model(x) + model(2 * x)).compile("min")
    twins.check(rows(device))


class Halves(Stack):
    def forward(self, x):
        x = self.blocks[:6](x)
        torch._dynamo.graph_break()
        return self.blocks[6:](x).square().mean()


class BrokenInALoop(Stack):
    """PyTorch leaves the loop to eager mode, and compiles one region that it calls for every block."""

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return x.sum() / 1e5


@pytest.mark.parametrize("kind", [Halves, BrokenInALoop])
def test_the_regions_of_a_broken_graph_share_the_budget(device, kind):
    twins, x = Twins(kind(depth=12, dropout=0.1), device), rows(device)
    twins.compile(twins.eager_peak(x) * 2 // 5)
    for _ in range(3):
        twins.check(x)


def test_outputs_that_pile_up_are_named_in_the_refusal():
    compiled, kept = torch.compile(Stack(depth=1).blocks[0], backend="holdall", options={"budget": "4MiB"}), []
    with pytest.raises(ha.BudgetError, match="no_grad"):
        kept.extend(compiled(rows("cpu")) for _ in range(20))
    assert len(kept) > 4


def test_two_forward_passes_before_one_backward_pass_share_the_budget(device):
    twins, x = Twins(Stack(dropout=0.1), device, lambda model, x: model(x) * model(x)), rows(device)
    twins.compile(twins.eager_peak(x) // 4).check(x)


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_shapes_are_planned_for(device, dynamic):
    twins = Twins(Stack(depth=6), device)
    twins.compile(twins.eager_peak(rows(device)) // 2, dynamic)
    for count in (100, 2048, 1500, 7):
        twins.check(rows(device, count))


def test_a_refusal_names_a_budget_that_works(device):
    twins, x = Twins(Stack(), device), rows(device)
    twins.eager_peak(x)
    minimum = minimum_bytes(twins.twin, x)
    twins.compile(minimum).check(x)
    with pytest.raises(ha.BudgetError, match="smaller batch"):
        twins.compiled(rows(device, 8192))
    twins.check(x)


def test_a_retained_graph_can_be_differentiated_again(device):
    def twice(model, x):
        loss = model(x)
        loss.backward(retain_graph=True)
        return loss

    Twins(Stack(depth=3, dropout=0.2), device, twice).compile("min").check(rows(device))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = nn.Linear(32, 64), nn.Linear(32, 4), nn.Linear(32, 4)

    def forward(self, x):
        a, b = self.body(x).tanh().chunk(2, dim=1)
        return self.left(a), self.right(b).T, x.argmax()


def test_what_the_loss_does_not_use_gets_no_gradient(device):
    twins = Twins(TwoHeads(), device, lambda model, x, used: sum(model(x)[each].square().mean() for each in used))
    twins.compile("64MiB")
    for used in ([0], [1], [1], [0, 1]):
        twins.check(rows(device), used)


def test_the_caller_may_change_an_output_in_place(device):
    class Shared(Stack):
        def forward(self, x):
            y = self.blocks[0](x) + 1
            return y, super().forward(y + 2)

    def loss(model, x):
        y, rest = model(x)
        return y.mul_(3).mean() + rest

    Twins(Shared(), device, loss).compile("min").check(rows(device))


def test_a_parameter_changed_before_the_backward_pass_is_an_error():
    model = Stack(depth=2)
    loss = torch.compile(model, backend="holdall")(rows("cpu"))
    model.blocks[1].up.weight.detach().zero_()
    with pytest.raises(ha.HoldallError, match=r"\(64, 32\) was changed in place"):
        loss.backward()


def test_a_forward_pass_that_is_dropped_frees_all_that_it_held(device):
    compiled, x = torch.compile(Stack(depth=4).to(device), backend="holdall", options={"budget": "min"}), rows(device)
    compiled(x)
    gc.disable()
    try:
        x = rows(device)
        loss, held = compiled(x), weakref.ref(x)
        del x
        assert held() is not None
        del loss
        assert held() is None
    finally:
        gc.enable()


def test_inference_is_planned_too(device):
    model, x = Stack().to(device).eval(), rows(device)
    with torch.inference_mode():
        assert torch.compile(model, backend="holdall", options={"budget": "64MiB"})(x) == model(x)
        assert minimum_bytes(model, x) < 8 * x.nbytes


def test_autocast_checkpoints_and_custom_functions_inside_a_region(device):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient

    class Mixed(Stack):
        def forward(self, x):
            with torch.autocast(device, torch.bfloat16):
                x = self.blocks[0](x)
            x = torch.utils.checkpoint.checkpoint(self.blocks[1], x, use_reentrant=False)
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (Doubled.apply(x),)).mean()

    Twins(Mixed(depth=2), device).compile("min").check(rows(device, 64))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_large_cross_entropy_needs_one_more_tensor_and_keeps_eagers_bits(device, reduction):
    class Loss(nn.Module):
        def forward(self, logits, labels):
            return functional.cross_entropy(logits, labels, reduction=reduction).sum()

    start, labels = torch.randn(1000, 8191, device=device), torch.randint(-1, 8191, (1000,), device=device)
    labels[labels < 900] = -100
    compiled, results = torch.compile(Loss(), backend="holdall", options={"budget": start.nbytes * 5 // 4}), []
    for loss in (Loss(), compiled):
        results += torch.autograd.grad(loss(start.requires_grad_() * 2, labels), start)
    assert torch.equal(*results)


def test_a_language_model_with_a_tied_head(device):
    config = transformers.GPT2Config(
        n_layer=6, n_embd=64, n_head=2, vocab_size=500, n_positions=64, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).train()
    twins = Twins(model, device, lambda model, tokens: model(tokens, labels=tokens).loss)
    tokens = torch.randint(500, (16, 64), device=device)
    twins.compile(twins.eager_peak(tokens) * 2 // 5)
    for _ in range(2):
        twins.check(tokens)


@pytest.mark.parametrize(("options", "message"), [({"budget": "512"}, "512MiB"), ({"bugdet": 1}, "no option 'bugdet'")])
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ha.InputError, match=message):
        torch.compile(Stack(depth=1), backend="holdall", options=options)(rows("cpu", 4))


def test_a_size_that_depends_on_data_breaks_the_graph_or_is_refused():
    def positives(x):
        return (x * 2)[x.nonzero()].sum()

    x = torch.arange(-2.0, 3.0)
    assert torch.compile(positives, backend="holdall")(x) == positives(x)
    torch.compiler.reset()
    with pytest.raises(ha.InputError, match=r"nonzero.* depends on data"):
        torch.compile(positives, backend="holdall", fullgraph=True)(x)
