"""What an agent's `run` touches: the agent, its chats, rewards and the recording endpoint."""
