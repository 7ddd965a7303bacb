from packprep.cli.main import main

main()
