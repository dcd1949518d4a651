from agentsdk.cli import main

main()
