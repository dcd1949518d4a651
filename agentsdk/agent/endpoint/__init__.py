"""An OpenAI-compatible endpoint that the policy answers and the rollout records."""
