from swarmhook.cli.main import main

main(prog_name="swarmhook")
