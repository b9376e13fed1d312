import re

import numpy as np
import pytest

from tests.browser.pages import click_and_wait, expect, get_current_pass, press_keys, wait_for_verdict

jax = pytest.importorskip("jax")
WIDTH, HEADS, LENGTH, VOCABULARY_SIZE = 16, 2, 8, 32


def apply_block(x, weights):
    with jax.named_scope("attention"):
        normal = jax.nn.standardize(x)
        q, k, v = ((normal @ weights[name]).reshape(-1, LENGTH, HEADS, WIDTH // HEADS) for name in "qkv")
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["out"]
    with jax.named_scope("mlp"):
        return x + jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"]


def compute_loss(weights, tokens):
    x = weights["embedding"][tokens[:, :-1]]
    for layer in weights["layers"]:
        x = apply_block(x, layer)
    return -(jax.nn.log_softmax(x @ weights["embedding"].T) * jax.nn.one_hot(tokens[:, 1:], VOCABULARY_SIZE)).mean()


def train_step(weights, tokens):
    value, gradients = jax.value_and_grad(compute_loss)(weights, tokens)
    return value, jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    layer = dict.fromkeys(["q", "k", "v", "out", "up", "down"], np.zeros((WIDTH, WIDTH), np.float32))
    weights = {"embedding": np.zeros((VOCABULARY_SIZE, WIDTH), np.float32), "layers": [layer, layer]}
    path = tmp_path_factory.mktemp("jax") / "train_step.mlir"
    path.write_text(jax.jit(train_step).lower(weights, np.zeros((2, LENGTH + 1), np.int32)).as_text(debug_info=True))
    return path


def test_the_dots_of_a_training_step_become_library_calls(page, module):
    page.goto("/")
    page.locator("#files").set_input_files(module)
    page.get_by_role("button", name="Trace").click()
    wait_for_verdict(page)
    expect(page.locator("#verdict")).to_contain_text("No pass changed the mathematics")

    press_keys(page, "j")
    for _ in range(20):
        if get_current_pass(page).inner_text() != "gemm-rewriter":
            press_keys(page, "j")
    expect(get_current_pass(page)).to_have_text("gemm-rewriter")
    expect(page.locator("#changes .change-entry").first).to_have_text(re.compile(r"\d\d ×dot → cublas-gemm"))  # noqa: RUF001

    dot, gemm = page.locator('.node.removed[data-name^="dot"]').first, page.locator('.added[data-name^="cublas-gemm."]')
    press_keys(page, "b")
    expect(dot).to_be_visible()
    expect(gemm.first).to_be_hidden()
    press_keys(page, "a")
    expect(dot).to_be_hidden()
    click_and_wait(page, gemm.first)
    expect(page.locator("#inspector .history")).to_contain_text(re.compile(r"dot\.\d+ became cublas-gemm\.\d+"))
    expect(page.locator("#inspector")).to_contain_text("test_transformer.py:")


def test_name_scopes_fold_and_unfold(page, server, module):
    report = server.trace_file(module.read_text(), passes="cse")
    page.goto(f"/runs/{report['id']}/steps/0")
    scope = page.locator('.node.scope[data-name$="/jvp(mlp)"]')
    expect(scope).to_contain_text("instructions")
    scope.focus()
    press_keys(page, "Enter", "f")
    frame = page.locator('.frame[data-name$="/jvp(mlp)"]')
    expect(frame).to_be_visible()
    expect(page.locator('.node[data-name^="tanh"]').first).to_be_visible()
    frame.locator("text").dispatch_event("click")
    expect(scope).to_be_visible()
    click_and_wait(page, page.get_by_role("button", name="Scopes"))
    expect(page.locator(".scope")).to_have_count(0)
