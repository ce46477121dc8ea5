from vbtrain.cli.app import main

main()
