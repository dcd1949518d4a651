"""A LangGraph graph with a tool, pointed at the rollout's endpoint."""

from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from agentsdk import Agent


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def build_graph(model):
    async def assistant(state):
        return {"messages": [await model.bind_tools([add]).ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    graph.add_node("assistant", assistant)
    graph.add_node("tools", ToolNode([add]))
    graph.add_edge(START, "assistant")
    graph.add_conditional_edges("assistant", tools_condition)
    graph.add_edge("tools", "assistant")
    return graph.compile()


class LangGraphAgent(Agent):
    async def run(self, sampling_params, *, raw_prompt, **fields):
        endpoint = self.endpoint("assistant")
        model = ChatOpenAI(model="policy", base_url=endpoint.base_url, api_key=endpoint.api_key)
        try:
            state = await build_graph(model).ainvoke(
                {"messages": raw_prompt}, {"recursion_limit": 8}
            )
        except GraphRecursionError:
            return 0.0
        return await self.grade(state["messages"][-1].content)
