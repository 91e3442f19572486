"""The command lines that `--help` ends with."""

_EXAMPLES = {
    "demo": ["", "--steps 20 --budget min"],
    "plan": [
        "model.onnx --shape input_ids=4x512 --train --budget 300MiB",
        "model.onnx --input feed.npz --html plan.html",
    ],
    "run": ["model.onnx --input feed.npz --output outputs.npz --budget 128MiB"],
    "train": [
        "model.onnx --data tokens.npz --budget 300MiB --output tuned.onnx",
        "base/ --data tickets.csv --eval 10% --keep-best macro_f1 --report report.html",
    ],
    "eval": ["tuned.onnx --data test.csv", "tuned/ --data test.csv --output predictions.csv"],
    "generate": ['model.hold --prompt "Once upon a time" --budget 256MiB', "model.gguf --input chats.jsonl"],
    "chat": ['model.gguf --system "Answer in one sentence." --budget 400MiB'],
    "serve": ["model.gguf --budget 400MiB", "adapter/ --port 8080 --parallel 2 --max-length 8192"],
    "convert": [
        "model.onnx model.hold",
        "base/ model.gguf --quantize q4_k_m",
        "base/ merged/ --adapter my-adapter/ --budget 128MiB",
    ],
    "export": [
        "model.onnx --shape input_ids=1x128 --output exported",
        "model.onnx --shape input_ids=1x32 input_ids=1x128 --budget 24MiB --threads 4 --output exported",
    ],
    "pack": ["buffers.csv --capacity 1048576 --output packed.csv"],
}


def examples_of(program: str) -> list[str]:
    """The example lines of a command such as "holdall run", or for "holdall" itself the first of each."""
    _, _, command = program.partition(" ")
    shown = {command: _EXAMPLES[command]} if command else {name: lines[:1] for name, lines in _EXAMPLES.items()}
    return [f"holdall {name} {line}".rstrip() for name, lines in shown.items() for line in lines]
