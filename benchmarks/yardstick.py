"""OpenVINO's bare forward pass, with no noise and no votes, as a measure of what a CPU can do.

Install it with `pip install --no-deps openvino`, which leaves out its telemetry.
"""

import warnings

import torch

from benchmarks.timing import calls_a_second


def openvino_rate(device, case, seconds):
    """Samples a second at the better of two batches, with as many requests in flight as it asks for."""
    import openvino

    (model,), images = case.build(device)
    with warnings.catch_warnings(action="ignore"):
        network = openvino.convert_model(model, example_input=images[:1])
    hints = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": "bf16" if case.precision == "bfloat16" else "f32",
    }
    rates = []
    for batch in (1, 4) if case.imagenet else (8, 64):
        x = torch.rand(batch, *images.shape[1:]).numpy()
        network.reshape(list(x.shape))
        queue = openvino.AsyncInferQueue(openvino.Core().compile_model(network, "CPU", hints))
        requests = 4 * len(queue)

        def work(queue=queue, x=x, requests=requests):
            for _ in range(requests):
                queue.start_async([x], share_inputs=True)
            queue.wait_all()

        work()
        rates.append(requests * batch * calls_a_second(work, seconds / 2, device))
    return max(rates)
