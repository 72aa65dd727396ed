from tests.pipeline.dialects.chat.conftest import agent, agent_model

__all__ = ["agent", "agent_model"]
