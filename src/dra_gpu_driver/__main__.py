from dra_gpu_driver.cli.main import main

main(prog_name="dra-gpu-driver")
