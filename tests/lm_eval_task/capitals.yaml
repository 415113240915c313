# A model-written task, small enough to check the wiring in seconds. Run it from the checkout.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/lm_eval_task/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
