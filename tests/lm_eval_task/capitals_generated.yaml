task: capitals_generated
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/lm_eval_task/capitals.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Peru: Lima\nNorway: Oslo\nGreece: Athens\n{{country}}:"
doc_to_target: " {{choices[label]}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 8
metric_list:
  - metric: exact_match
