from speechmc.cli.main import main

raise SystemExit(main())
