# LAMBADA (Paperno et al., 2016): predict the last word of a passage.
# Each line of lambada-1000.jsonl is {"text": ...}. Put that file here, or in the working folder.
task: lambada_1000
dataset_path: json
dataset_kwargs:
  data_files:
    test: lambada-1000.jsonl
test_split: test
output_type: loglikelihood
doc_to_text: "{{ text.rsplit(' ', 1)[0] }}"
doc_to_target: " {{ text.rsplit(' ', 1)[1] }}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
