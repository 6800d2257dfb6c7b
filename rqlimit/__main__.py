from rqlimit.cli import main

main(prog_name="rqlimit")
