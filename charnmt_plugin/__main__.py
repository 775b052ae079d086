from charnmt_plugin.cli import main

main()
