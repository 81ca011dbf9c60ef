"""`ppcomo benchmark`. A suite is a function that returns a table; its docstring is the title."""

SUITES = {
    "accelerate": "ppcomo.benchmark.backbones:accelerate",
    "commands": "ppcomo.benchmark.commands:commands",
    "dissection": "ppcomo.benchmark.dissection:dissection",
    "evaluation": "ppcomo.benchmark.networks:evaluation",
    "input": "ppcomo.benchmark.input:input_pipeline",
    "paddleclas": "ppcomo.benchmark.backbones:paddleclas",
    "serving": "ppcomo.benchmark.serving:serving",
    "shapes": "ppcomo.benchmark.backbones:shapes",
    "startup": "ppcomo.benchmark.commands:startup",
    "training": "ppcomo.benchmark.networks:training",
}
