"""lm-evaluation-harness against the server. Its `lm_eval` command may be in another environment."""

import json
import os
import shutil
import subprocess

import pytest

import samebits as sb
from tests.support.prompts import MODEL
from tests.support.serving import NAME, serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.large,
    pytest.mark.real_model,
    pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs lm_eval[api] on the PATH"),
]

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "place",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    rows = [{"land": land, "city": city, "place": i} for i, (land, city) in enumerate(CAPITALS.items())]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        shared = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
            "test_split": "test",
            "doc_to_text": "The capital of {{land}} is",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task))


def test_the_harness_gets_the_scores_and_texts_of_the_library(tmp_path):
    llm = sb.LLM(MODEL, max_batch=8)
    llm.tokenizer.save_pretrained(tmp_path / "tokenizer")
    write_tasks(tmp_path)
    with serving(llm) as server:
        model = f"model={NAME},base_url={server.url}/completions,tokenizer={tmp_path / 'tokenizer'}"
        command = ["lm_eval", "--model", "local-completions", "--model_args", model, "--batch_size", "4"]
        command += [
            "--tasks",
            ",".join(TASKS),
            "--include_path",
            ".",
            "--output_path",
            "out",
            "--log_samples",
        ]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)

    def samples(task):
        (path,) = tmp_path.glob(f"out/*/samples_{task}_*.jsonl")
        rows = list(map(json.loads, path.read_text().splitlines()))
        assert len(rows) == len(CAPITALS)
        return [(f"The capital of {row['doc']['land']} is", row) for row in rows]

    for prompt, row in samples("choose"):
        start = len(llm.tokenizer.encode(prompt)) - 1
        want = [sum(each[start:]) for each in llm.score([f"{prompt} {city}" for city in CAPITALS.values()])]
        assert [float(score) for score, _ in row["filtered_resps"]] == want
        assert row["acc"] == 1
    for prompt, row in samples("write"):
        (want,) = llm.generate([prompt], sb.SamplingParams(max_tokens=6, stop=[".", ","]))
        assert row["filtered_resps"] == [want.text]
