from tdformer.cli import main

main()
