"""Runs of each kind that the report shows. Each recipe fills a folder, and returns its runs."""

from PIL import Image

import genbatch
from tests.evaluation.report_engine import COLOURS, passes, pixel, quality
from tests.evaluation.support import lose_rows_from_4, make_run

ENGINE = "tests.evaluation.report_engine.Engine"
DRAW = ("modality=text2img", f"dit.engine={ENGINE}", "dit.model=painter")
WRITE = ("modality=text2text", f"ar.engine={ENGINE}")
SHAPES = [
    {"prompt": f"three {colour} {shape}", "tag": shape} for shape in ("stars", "discs") for colour in COLOURS
]
STEPS = (100, 200, 1000)
HOSTILE = '</script><img src=x onerror="document.title=\'run\'"><!-- \u2028 $data #&=%+ "'


def sweep(root):
    run = make_run(root / "sweep", SHAPES, "-m", *DRAW, "samples=2", "dit.guidance=1,2,3,4", "seed=4242")
    points = genbatch.open_sweep(run)
    points.score(quality, name="aesthetic")
    points.score(passes)
    points.score(lambda row: (1 + pixel(row)[0] + pixel(row)[1]) / 10_000, name="tiny")
    return [run]


def two_settings(root):
    run = make_run(root / "grid", SHAPES[:1], "-m", *DRAW, "dit.guidance=100,10,1", "dit.steps=4,8")
    genbatch.open_sweep(run).score(lambda row: pixel(row)[1], name="n")
    return [run]


def checkpoints(root):
    names = [*(f"checkpoint-{step}" for step in STEPS), "final"]
    models = ",".join(f"experiments/a-long-name-for-the-same-training-run/{name}/unet" for name in names)
    run = make_run(root / "checkpoints", SHAPES, "-m", *DRAW[:2], f"dit.model={models},base")
    genbatch.open_sweep(run).score(lambda row: (pixel(row)[2] or 110) ** 0.5 + pixel(row)[0] / 4, name="clip")
    return [run]


def two_runs(root):
    """The second file has one more line at the top, and one more column."""
    longer = [row | {"note": "checked"} for row in [{"prompt": "a new line"}, *SHAPES]]
    runs = [
        make_run(root / name, rows, *DRAW, f"dit.guidance={guidance}")
        for name, rows, guidance in [("first", SHAPES, 1), ("second", longer, 2)]
    ]
    genbatch.open_sweep(root).score(quality)
    return runs


def trial(root):
    """A short trial is left in the sweep. It has none of the discs."""
    rows = [row | {"note": "checked" if "red" in row["prompt"] else ""} for row in SHAPES]
    make_run(root / "trial", rows, "-m", *DRAW, "dit.guidance=4", "data.limit=2")
    run = make_run(root / "trial", rows, "-m", *DRAW, "dit.guidance=1,2")
    points = genbatch.open_sweep(run)
    points.score(quality)
    points.score(lambda row: {}["a missing key"], name="broken")
    return [run]


def prompt_sweep(root):
    start = "a detailed studio photograph of three very large and shiny"
    prompts = f"prompt='{start} red stars at night','{start} green stars at night'"
    genbatch.sweep(*DRAW, prompts, f"output.dir={root / 'prompts'}").score(
        lambda row: len(row["prompt"]), name="n"
    )
    return [root / "prompts"]


def photos(folder, **colours):
    folder.mkdir(exist_ok=True)
    for name, colour in colours.items():
        Image.new("RGB", (400, 400), colour).save(folder / f"{name}.png")
    return [{"id": name, "prompt": f"add red to the {name}", "image": f"{name}.png"} for name in colours]


def edits(root):
    """Two runs that share only the wall's picture. One picture has changed since, and one is gone."""
    runs = []
    for name, colour in [("day", "yellow"), ("night", "purple")]:
        rows = photos(root / name, wall="grey", sky=colour, door=colour, roof=colour)
        runs.append(make_run(root / name / "edits", rows, *DRAW, "modality=img2img"))
    photos(root / "night", door="black")
    (root / "night" / "roof.png").unlink()
    return runs


def inpainting(root):
    rows = [row | {"stencil": "hole.png"} for row in photos(root / "masked", wall="grey", hole="white")[:1]]
    return [make_run(root / "masked" / "run", rows, *DRAW, "modality=img2img", "data.mask_column=stencil")]


def captions(root):
    rows = [
        row | {"prompt": "What is this?", "transcript": f"A plain {row['id']}."}
        for row in photos(root / "photos", wall="grey", sky="skyblue")
    ]
    run = make_run(
        root / "photos" / "captions", rows, "-m", *WRITE, "modality=img2text", "ar.model=small,large"
    )
    genbatch.open_sweep(run).score("cer", reference="transcript")
    return [run]


def chats(root):
    """Only a real engine takes tools. Each row's reply is one token, which its request favours."""
    from tests.ar import tiny

    def turns(**texts):
        return [{"role": role.rstrip("_"), "content": text} for role, text in texts.items()]

    trip = turns(
        system="Be brief.", user="I am in Lisbon.", assistant="Enjoy the trams.", user_="Which river?"
    )
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Bergen"}}</tool_call>'
    asked = {
        "The Douro.§": {"messages": trip},
        "Take an umbrella.§": {"messages": tiny.TOOL_TURNS, "tools": tiny.TOOLS},
        f"{call}§": {"messages": turns(user="Is it raining?"), "tools": tiny.TOOLS},
        "A line of a long reply.\n": {"messages": turns(user="Write at length."), "max_tokens": 80},
    }
    words = tiny.tokenizer(tiny.USES_TOOLS)
    words.add_tokens(list(asked))
    words.save_pretrained(model := tiny.text_model(root / "model"))
    rows = [
        {"body": body | {"stop": "§", "logit_bias": {words.convert_tokens_to_ids(reply): 100}}}
        for reply, body in asked.items()
    ]
    rows[0]["answer"] = "The Tagus."
    engine = ("modality=text2text", "ar.engine=transformers", f"ar.model={model}")
    run = make_run(root / "chats", rows, *engine, "samples=2", "ar.temperature=1")
    genbatch.open_run(run).score(lambda row: 172.8 + row["row"], name="reward")
    return [run]


def failures(root):
    rows = [{"prompt": text, "tag": tag} for text in ("fine", "refuse", HOSTILE) for tag in ("x", HOSTILE)]
    run = make_run(root / "failures", rows, *DRAW, "samples=2", "dit.size=512x400", f"seed={2**60 + 1}")
    lose_rows_from_4(run)
    return [run]


def long(root):
    rows = [
        {"prompt": f"question number {number}.", "tag": number % 30, "half": ("even", "odd")[number % 2]}
        for number in range(450)
    ]
    run = make_run(root / "long", rows, *WRITE, "ar.model=small")
    genbatch.open_run(run).score(lambda row: row["row"] % 7, name="n")
    return [run]
