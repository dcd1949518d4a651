"""The ready search agent, on the corpus beside this file."""

from pathlib import Path

from pydantic import FilePath

from agentsdk_agents import SearchAgent


class IslandSearch(SearchAgent):
    class Options(SearchAgent.Options):
        corpus: FilePath = Path(__file__).with_name("corpus.jsonl")
