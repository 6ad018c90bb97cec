# For experiments that must be reproducible: mendrun restarts after a crash or a hang, and never
# changes the numbers. Where the cure is another precision, padding side or micro-batch, it stops,
# keeps the last good checkpoint and leaves the choice to you.
#
#   mendrun --mend-policy configs/policies/cautious.yaml --nproc_per_node 8 train.py

restarts:
  max: 2             # without progress
  max_lost_work: 5m  # never start again from step 0 after more training than this

numerics:
  max_skipped: 0     # never drop the update of a bad batch

# A rule with a built-in one's name keeps its `when`, and gets this ladder instead.
rules:
  fp16-overflow:
    try: [{stop: "bf16 would probably cure it, but this policy leaves the precision alone."}]
  bf16-unsupported:
    try: &same-precision [{stop: This policy leaves the precision alone.}]
  precision-conflict:
    try: *same-precision

  pad-right:
    try: &same-padding [{stop: This policy leaves the padding side alone.}]
  pad-left:
    try: *same-padding

  gpu-oom:
    try:
      # The allocator's settings change no result.
      - {if: {detail: fragmentation}, allocator: "expandable_segments:True"}
      - {stop: This policy leaves the micro-batch alone.}
  # Fewer loader workers would change the order of random augmentations.
  host-oom:
    try: [{stop: This policy leaves the micro-batch and the loader workers alone.}]
  shared-memory:
    try: &same-workers [{stop: This policy leaves the loader workers alone.}]
  too-many-threads:
    try: [{stop: This policy leaves the threads and the loader workers alone.}]
  resource-limit:
    try: *same-workers
  loader-failure:
    try: *same-workers
