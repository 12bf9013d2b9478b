from ipu_optim.cli import main

main(prog_name="ipu-optim")
