from tpu_mm.cli.main import main

main()
