"""An HTTP endpoint, in OpenAI's and Anthropic's protocols, that a policy answers."""
