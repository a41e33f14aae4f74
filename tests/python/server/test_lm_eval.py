"""lm-evaluation-harness against the server, with the server's tokenizer."""

import importlib

import oracle
import pytest
import torch

lm_eval = pytest.importorskip("lm_eval", reason="`make test-long` installs it")

DOCS = [
    {"question": "The sea is", "choices": ["wet", "very dry"], "answer": 0},
    {"question": "2+2=", "choices": ["5", "4"], "answer": 1},
]
FORMS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer", "metric_list": [{"metric": "acc"}]},
    "generate_until": {
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 5, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.mark.long
def test_it_scores_and_generates_as_transformers_does(tiny_model, make_llm, serve, data_folder, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    llm = make_llm()
    url, data = serve(llm, api_key="secret").url, data_folder("docs", test=DOCS)
    common = {"dataset_path": data, "test_split": "test", "doc_to_text": "{{question}}"}
    tasks = [common | {"task": name, "output_type": name} | form for name, form in FORMS.items()]
    options = {"base_url": f"{url}/v1/completions", "model": "base", "tokenizer_backend": "remote"}
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    manager = importlib.import_module("lm_eval.tasks").TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        "local-completions", options | {"auth_token": "secret"}, tasks, batch_size=2, task_manager=manager
    )

    model, tokenizer = oracle.torch_model(tiny_model()), llm.get_tokenizer()
    samples = (results["samples"][name] for name in FORMS)
    for doc, scored, generated in zip(DOCS, *samples, strict=True):
        prompt = tokenizer.encode(doc["question"])
        for choice, (logprob, _) in zip(doc["choices"], scored["filtered_resps"], strict=True):
            with torch.no_grad():
                expected = oracle.torch_logprobs(model, prompt + tokenizer.encode(f" {choice}"))[len(prompt) - 1 :]
            assert logprob == pytest.approx(float(expected.sum()), abs=1e-3)
        assert generated["filtered_resps"] == [tokenizer.decode(oracle.torch_greedy(model, prompt, 5))]
