"""What a trainer needs beyond the engine's own methods: TRL's `rollout_func`, and weights that come by NCCL."""
