# From the repository's root: sky jobs launch examples/clusters/skypilot.yaml --env OUTPUT=s3://BUCKET/runs/gpt
name: vbtrain
num_nodes: 2
resources:
  accelerators: L4:1
  use_spot: true
workdir: .
envs:
  OUTPUT: null  # SkyPilot asks for it
setup: |
  uv venv --python 3.12 ~/vbtrain-env
  uv pip install --python ~/vbtrain-env '.[buckets]'
# After a preemption, SkyPilot runs this on new machines, and the run goes on from its last checkpoint.
run: |
  ~/vbtrain-env/bin/vbtrain run configs/gpt.yaml "output=$OUTPUT" workers=null --resume
