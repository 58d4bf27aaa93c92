from partition.cli import main

main()
