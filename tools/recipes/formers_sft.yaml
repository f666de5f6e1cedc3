# python -m paddle_muon run paddleformers-cli train formers_sft.yaml
# docs/paddleformers.md has the data's format, and the lines to add on a CPU.
stage: SFT
fine_tuning: full
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
download_hub: huggingface
output_dir: formers_sft

train_dataset_path: data.jsonl
eval_dataset_path: data.jsonl
train_dataset_prob: "1.0"
train_dataset_type: messages
template_backend: jinja
mix_strategy: concat
max_seq_len: 512

do_train: true
max_steps: 1000
save_steps: 100
logging_steps: 10
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
report_to: none

optim: muon
muon_options: {update_size: like_adamw}
learning_rate: 2.0e-5
weight_decay: 0.1
warmup_steps: 20
