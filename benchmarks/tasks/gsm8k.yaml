# GSM8K (Cobbe et al., 2021): word problems in arithmetic, marked by the last number that the model writes.
# Each line of gsm8k-500.jsonl is {"question": ..., "answer": ...}. Put that file here, or in the working folder.
# The five worked examples are other questions of that file, not the training set's as in the harness's gsm8k.
task: gsm8k_500
dataset_path: json
dataset_kwargs:
  data_files:
    test: gsm8k-500.jsonl
test_split: test
fewshot_split: test
num_fewshot: 5
output_type: generate_until
doc_to_text: "Question: {{ question }}\nAnswer:"
doc_to_target: "{{ answer }}"
generation_kwargs:
  until: ["Question:"]
  do_sample: false
  max_gen_toks: 256
filter_list:
  - name: last-number
    filter:
      - function: regex
        regex_pattern: '-?\d[\d,]*(?:\.\d+)?'
        group_select: -1
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: ['(?s).*#### ', ',', '\.0+$']
