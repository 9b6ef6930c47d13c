"""`python -m benchmarks.drafting WORKSPACE RUN_ID`: a trained model's greedy findings, with and without drafts.

What drafts save depends on how formulaic a model's reports are, so this takes a finished run of your own. It writes
for the first test studies of the workspace's cohort, and prints figures alone.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

from benchmarks.measure import paired, seconds
from cxr_vlm.data.labels import pnu_string
from cxr_vlm.data.prompt_input import PromptInput
from cxr_vlm.data.shards import ShardReader
from cxr_vlm.model.generation import Generated, Prompt, generate
from cxr_vlm.model.hardware import choose_hardware
from cxr_vlm.runs.trained import TrainedRun
from cxr_vlm.steps.train.objective import TrainingData
from cxr_vlm.storage.workspace import Workspace

BATCHES = 4  # The first has nothing to draft from.
REPEATS = 3


def compare(workspace: Workspace, run_id: str) -> dict[str, object]:
    run, hardware = TrainedRun.find(workspace, None, run_id), choose_hardware()
    bundle, films = run.model(workspace).load(hardware), ShardReader(workspace.shards)
    vlm, settings, prompts = bundle.vlm, run.settings.evaluate, []
    for study in TrainingData(workspace, BATCHES * settings.batch_size).studies("test"):
        given = PromptInput.of_study(study, pnu_string(study.labels) if run.has_classifier else None)
        prompts.append(Prompt(vlm.prompter.encode("findings", given), settings.max_new_tokens("findings")))
    paths = {str(image) for prompt in prompts for image in prompt.tokens.images}
    patches = {path: bundle.encode(films.image(path)).patches for path in paths}

    write = partial(
        generate, vlm, prompts, lambda some: torch.cat([patches[path] for path in some]), settings.batch_size
    )
    plain: dict[int, Generated] = {}
    drafted: dict[int, Generated] = {}
    plain_s, drafted_s = [], []
    for _ in range(REPEATS):
        plain_s.append(seconds(lambda: plain.update(write(drafts=False))))
        drafted_s.append(seconds(lambda: drafted.update(write(drafts=True))))
    return paired(
        plain_s,
        drafted_s,
        prompts=len(prompts),
        new_tokens=sum(len(one.ids) for one in plain.values()),
        distinct_reports=len(set(plain.values())),
        equal_reports=sum(plain[index] == drafted[index] for index in plain),
        hardware=hardware.describe(),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("run_id")
    arguments = parser.parse_args()
    print(json.dumps(compare(Workspace(arguments.workspace), arguments.run_id), indent=2))
